//! Keeps the process's resident memory near what it really uses.

/// Buffers of many sizes pass between threads, and the allocator holds on to several times their
/// sum. Getting pages back from the kernel is slow, so they are given up only beyond `bound`.
pub fn trim_above(bound: u64) {
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap_or_default();
    let mut pages = sizes.split(' ').skip(1).map(|field| field.parse::<u64>().unwrap_or(0));
    let (resident, of_files) = pages.next().zip(pages.next()).unwrap_or_default();
    if resident.saturating_sub(of_files) * rustix::param::page_size() as u64 > bound {
        // SAFETY: the call takes only an integer.
        #[cfg(target_env = "gnu")]
        unsafe {
            libc::malloc_trim(0)
        };
    }
}
