fn main() -> std::process::ExitCode {
    colfs::cli::main()
}
