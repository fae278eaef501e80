//! Measures the process's resident memory, and returns freed memory to the kernel.

/// The process's resident memory, apart from mapped files.
pub fn resident_bytes() -> Option<u64> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    let mut pages = sizes.split(' ').skip(1).map_while(|field| field.parse::<u64>().ok());
    let (resident, of_files) = pages.next().zip(pages.next())?;
    Some(resident.saturating_sub(of_files) * rustix::param::page_size() as u64)
}

/// Gives the allocator's free pages back to the kernel, if more than `bound` bytes are resident.
///
/// Buffers of many sizes pass between threads, and the allocator holds on to several times their
/// sum. Getting pages back from the kernel is slow, so they are not given up sooner.
pub fn trim_above(bound: u64) {
    if resident_bytes().is_some_and(|resident| resident > bound) {
        // SAFETY: the call takes only an integer.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0)
        };
    }
}
