fn main() -> std::process::ExitCode {
    wingbeat::run()
}
