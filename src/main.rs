fn main() -> std::process::ExitCode {
    colfs::internals::main()
}
