fn main() -> std::process::ExitCode {
    ringfence::main(std::process::exit)
}
