fn main() -> std::process::ExitCode {
    ringfence::main()
}
