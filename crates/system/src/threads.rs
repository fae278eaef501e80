//! What keeps a background thread from harming the rest of the process.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs background `work`, and returns whether it finished. A panic in it is logged by the panic
/// hook and ends only this work, so the calling thread goes on.
pub fn catch_panic(work: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(work)).is_ok()
}

/// Gives the calling thread the lowest best-effort I/O priority. The idle class, which is lower
/// still, would starve under a steady workload.
pub fn lower_io_priority() {
    const WHO_PROCESS: libc::c_int = 1;
    const THIS_THREAD: libc::c_int = 0;
    const CLASS_BEST_EFFORT: libc::c_int = 2 << 13;
    const LOWEST_LEVEL: libc::c_int = 7;
    // SAFETY: the call takes only integers, and affects only this thread.
    unsafe {
        libc::syscall(
            libc::SYS_ioprio_set,
            WHO_PROCESS,
            THIS_THREAD,
            CLASS_BEST_EFFORT | LOWEST_LEVEL,
        )
    };
}
