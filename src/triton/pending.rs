//! The responses to one request.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use wingbeat_core::{Error, Event};
use wingbeat_system::sync::lock;
use wingbeat_wire::schema::TensorSpec;
use wingbeat_wire::{Failure, Response, ResponseBuilder, WireTensor, schema};

use super::api::{Code, Request, Responses, TritonError};

/// A request that the backend has taken. It is answered exactly once, if only by being dropped.
pub struct PendingRequest {
    responses: Responses,
    wanted: Vec<String>,
    /// Whether the model may send several responses.
    pub streams: bool,
    /// Setting this cancels any rows that still run. The proxy's cancellation sets it, and so does
    /// the last response.
    unwanted: AtomicBool,
    /// This becomes `None` once the request is answered, which releases it to Triton.
    open: Mutex<Option<Open>>,
}

struct Open {
    request: Request,
    rows: usize,
    answer: Option<ResponseBuilder>,
}

impl PendingRequest {
    pub fn new(request: Request, streams: bool) -> Result<Self> {
        Ok(Self {
            responses: request.responses()?,
            wanted: request.wanted_outputs()?,
            streams,
            unwanted: AtomicBool::new(false),
            open: Mutex::new(Some(Open { request, rows: 1, answer: None })),
        })
    }

    pub fn inputs(&self, specs: &[&'static TensorSpec]) -> Result<Vec<WireTensor>, Error> {
        let inputs =
            lock(&self.open).as_ref().expect("read before answering").request.inputs(specs);
        inputs.unwrap_or_else(|error| Err(Error::Internal(error.to_string())))
    }

    /// Sets the builder that gathers the events of the request's `rows` rows.
    pub fn expect(&self, rows: usize, answer: ResponseBuilder) {
        if let Some(open) = lock(&self.open).as_mut() {
            (open.rows, open.answer) = (rows, Some(answer));
        }
    }

    /// Answers a probe, a health check or a cancellation, which Triton's statistics do not count.
    pub fn answer_uncounted(&self, answer: Result<Vec<WireTensor>, Error>) {
        let _request = lock(&self.open).take();
        match answer {
            Ok(outputs) => _ = self.send(&outputs, true),
            Err(error) => self.fail(describe(&Failure::Error(error))),
        }
    }

    /// Sends one response of a request that has no [`ResponseBuilder`].
    pub fn respond(&self, outputs: Vec<WireTensor>, is_last: bool) {
        let response = match is_last {
            true => Response::Last { outputs, succeeded: true },
            false => Response::Partial(outputs),
        };
        lock(&self.open).take_if(|open| !self.deliver(open, response));
    }

    pub fn refuse(&self, failure: Failure) {
        lock(&self.open).take_if(|open| !self.deliver(open, Response::Failed(failure)));
    }

    pub fn refuse_with(&self, code: Code, message: &str) {
        if let Some(open) = lock(&self.open).take() {
            report(&open, false);
            self.fail(TritonError::new(code, message));
        }
    }

    pub fn cancel(&self) {
        self.unwanted.store(true, Ordering::Relaxed);
    }

    pub fn absorb(&self, row: usize, event: Event) {
        if let Some(Open { answer: Some(answer), .. }) = lock(&self.open).as_mut() {
            answer.absorb(row, event);
        }
    }

    /// Sends every response that is ready.
    pub fn flush(&self) {
        let mut slot = lock(&self.open);
        while let Some(open) = slot.as_mut()
            && let Some(response) = open.answer.as_mut().and_then(|a| a.next_response(self.streams))
        {
            if !self.deliver(open, response) {
                *slot = None;
            }
        }
    }

    /// Returns whether the request goes on. It is counted before its last response is sent, so that
    /// a client that has its answer finds it in the statistics.
    fn deliver(&self, open: &Open, response: Response) -> bool {
        match response {
            Response::Partial(outputs) if self.send(&outputs, false) => return true,
            Response::Partial(_) => report(open, false),
            Response::Last { outputs, succeeded } => {
                report(open, succeeded);
                self.send(&outputs, true);
            }
            Response::Failed(failure) => {
                report(open, false);
                self.fail(describe(&failure));
            }
        }
        false
    }

    pub fn is_cancelled(&self) -> bool {
        self.unwanted.load(Ordering::Relaxed) || self.responses.is_cancelled()
    }

    /// Returns whether the outputs went out. If not, the request has ended with the reason.
    fn send(&self, outputs: &[WireTensor], last: bool) -> bool {
        let sent = self.responses.start().and_then(|mut response| {
            let filled = (outputs.iter())
                .filter(|tensor| self.wanted.iter().any(|name| name == tensor.spec.name))
                .try_for_each(|tensor| response.add(tensor));
            let error = filled.err().map(|e| TritonError::new(Code::Internal, &e.to_string()));
            let whole = error.is_none();
            response.send(last, error).map(|()| whole)
        });
        let sent = sent.inspect_err(|error| log::error!("cannot send a response: {error}"));
        let sent = sent.unwrap_or(false);
        self.unwanted.fetch_or(last || !sent, Ordering::Relaxed);
        sent
    }

    fn fail(&self, error: TritonError) {
        self.cancel();
        if let Err(error) = self.responses.start().and_then(|last| last.send(true, Some(error))) {
            log::error!("cannot send a response: {error}");
        }
    }
}

fn describe(failure: &Failure) -> TritonError {
    let Failure::Error(error) = failure else {
        return TritonError::new(Code::Cancelled, "the request was cancelled");
    };
    let code = match error {
        Error::Invalid { .. } => Code::InvalidArgument,
        Error::QueueFull { .. } | Error::Unavailable(_) => Code::Unavailable,
        Error::Internal(_) => Code::Internal,
    };
    TritonError::new(code, &schema::describe(error))
}

fn report(open: &Open, succeeded: bool) {
    if let Err(error) = open.request.report(succeeded, open.rows) {
        log::error!("cannot report a request's statistics: {error}");
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.refuse_with(Code::Internal, "the request ended with no answer");
    }
}
