//! Wider vector instructions for the few loops that scans spend their time in.

/// Runs `work` compiled for AVX2 where the processor has that, as far as it is inlined.
#[inline(always)]
pub(crate) fn widely<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has just been found to have it.
        return unsafe { with_avx2(work) };
    }
    work()
}
