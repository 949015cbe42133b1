//! A queue through which a server's log goes to a dedicated thread, so that a stalled log reader
//! cannot block any other thread.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::io::{self, Write};
use std::panic::{self, PanicHookInfo, UnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use super::sync::lock;

const MOST_LINES: usize = 1024;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const PANIC_TIMEOUT: Duration = Duration::from_millis(100);

/// A closure that writes one log line.
type Line = Box<dyn FnOnce() + Send + UnwindSafe>;

struct Queue {
    lines: VecDeque<Line>,
    dropped: usize,
    /// Whether any line is waiting or being written.
    is_busy: bool,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { lines: VecDeque::new(), dropped: 0, is_busy: false });
static CHANGED: Condvar = Condvar::new();

/// Starts the thread, which runs until the process ends, and sends panic messages through it too.
/// The thread calls `warn` to say that lines were dropped, so `warn` must bypass the queue.
pub fn start(warn: fn(&str)) {
    let writer = thread::Builder::new().name("wingbeat-log".into());
    writer.spawn(move || keep_writing(warn)).expect("the system can start a thread");
    panic::set_hook(Box::new(report_panic));
}

/// A full queue drops its oldest line, since the newest ones say how a process ended.
pub fn push(write: impl FnOnce() + Send + UnwindSafe + 'static) {
    let mut queue = lock(&QUEUE);
    if queue.lines.len() == MOST_LINES {
        queue.lines.pop_front();
        queue.dropped += 1;
    }
    queue.lines.push_back(Box::new(write));
    queue.is_busy = true;
    CHANGED.notify_all();
}

/// Waits a short while for the queue to empty. It is called wherever the process may end next.
pub fn flush() {
    wait_until_idle(FLUSH_TIMEOUT);
}

/// A writer that sends standard error through the queue. Each call of `write` counts as one line.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = bytes.to_vec();
        // A failure to log has nowhere to be reported.
        push(move || drop(io::stderr().write_all(&line)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn wait_until_idle(timeout: Duration) {
    drop(CHANGED.wait_timeout_while(lock(&QUEUE), timeout, |queue| queue.is_busy));
}

fn keep_writing(warn: fn(&str)) {
    let mut queue = lock(&QUEUE);
    loop {
        let Some(write) = queue.lines.pop_front() else {
            queue.is_busy = false;
            CHANGED.notify_all();
            queue = CHANGED.wait(queue).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        let dropped = std::mem::take(&mut queue.dropped);
        drop(queue);
        // A panic costs one line, and its message is queued like any other.
        let _ = catch_unwind(|| {
            if dropped > 0 {
                warn(&format!("dropped {dropped} lines of the log, which was not being read"));
            }
            write();
        });
        queue = lock(&QUEUE);
    }
}

fn report_panic(panic: &PanicHookInfo) {
    let mut text = format!("thread '{}' {panic}\n", thread::current().name().unwrap_or("unnamed"));
    let backtrace = Backtrace::capture();
    if backtrace.status() == BacktraceStatus::Captured {
        text += &backtrace.to_string();
    }
    let keeps_up = !lock(&QUEUE).is_busy;
    Stderr.write_all(text.as_bytes()).ok();
    // Wait briefly, since an abort may follow at once. Skip the wait if the log has already
    // stalled.
    if keeps_up {
        wait_until_idle(PANIC_TIMEOUT);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read};
    use std::os::fd::OwnedFd;
    use std::os::unix::net::UnixStream;
    use std::process::Command;

    use super::*;

    const IS_CHILD: &str = "WINGBEAT_TEST_LOG_CHILD";
    const PATIENCE: Duration = Duration::from_secs(60);
    const LINES: usize = 3000;

    fn log_and_panic() {
        start(|text| eprintln!("{text}"));
        (0..LINES).for_each(|n| Stderr.write_all(format!("line {n}\n").as_bytes()).unwrap());
        thread::spawn(|| panic!("on purpose")).join().unwrap_err();
        println!("survived");
        wait_until_idle(PATIENCE);
    }

    /// The panic hook is global to the process, so the test runs itself in a child process.
    #[test]
    fn neither_a_line_nor_a_panic_waits_for_a_full_stderr() {
        if std::env::var_os(IS_CHILD).is_some() {
            return log_and_panic();
        }
        let [(out, stdout), (mut log, mut stderr)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        stderr.set_nonblocking(true).unwrap();
        while stderr.write(b"\n").is_ok() {}
        stderr.set_nonblocking(false).unwrap();
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["neither_a_line_nor_a_panic_waits_for_a_full_stderr", "--nocapture"])
            .envs([(IS_CHILD, "1"), ("RUST_BACKTRACE", "0")])
            .stdout(OwnedFd::from(stdout))
            .stderr(OwnedFd::from(stderr))
            .spawn()
            .unwrap();
        out.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut said = BufReader::new(&out).lines().map_while(Result::ok);
        let survived = said.any(|line| line.ends_with("survived"));
        let mut text = String::new();
        log.read_to_string(&mut text).unwrap();
        assert!(child.wait().unwrap().success() && survived, "{text}");

        let numbers = |prefix: &str| -> Vec<usize> {
            let rests = text.lines().filter_map(|line| line.strip_prefix(prefix));
            rests.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
        };
        let (written, dropped) = (numbers("line "), numbers("dropped ").iter().sum::<usize>());
        assert!(dropped > 0 && written.is_sorted());
        assert_eq!((written.len() + dropped, written.last()), (LINES, Some(&(LINES - 1))));
        assert!(
            text.contains("panicked at crates/system/src/threads/log_queue.rs")
                && text.ends_with("on purpose\n")
        );
    }
}
