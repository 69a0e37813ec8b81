//! The signal handler that tells a protected memory of the first write to each of its pages.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::sync::OnceLock;

use super::Pages;

type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// wasmtime's handler, which gets every other fault.
static NEXT: OnceLock<Handler> = OnceLock::new();

thread_local! {
    static WATCHED: Cell<*const Pages> = const { Cell::new(std::ptr::null()) };
}

/// While it lives, this thread may write a protected memory.
pub(crate) struct Watching<'a>(PhantomData<(&'a Pages, *const ())>);

/// Puts the handler before wasmtime's, which the first engine installs, and says whether memories may be protected.
pub(crate) fn watch_writes(_: &wasmtime::Engine) -> bool {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    // Other systems report these faults by other means.
    cfg!(target_os = "linux") && *INSTALLED.get_or_init(install)
}

fn install() -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with `SA_SIGINFO` its function is a `Handler`. The new action keeps
    // wasmtime's flags, so its handler is called as it expects to be.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        if libc::sigaction(libc::SIGSEGV, std::ptr::null(), &mut action) != 0 || action.sa_flags & libc::SA_SIGINFO == 0
        {
            return false;
        }
        NEXT.get_or_init(|| std::mem::transmute::<usize, Handler>(action.sa_sigaction));
        action.sa_sigaction = on_fault as Handler as usize;
        libc::sigaction(libc::SIGSEGV, &action, std::ptr::null_mut()) == 0
    }
}

/// It takes no lock and allocates nothing, as a signal handler must not.
unsafe extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel gave `info`, and `Watching` borrows the pages for as long as the pointer is set.
    unsafe {
        let admitted = WATCHED.get().as_ref().is_some_and(|pages| pages.admit_write((*info).si_addr().addr()));
        if !admitted && let Some(next) = NEXT.get() {
            next(signal, info, context);
        }
    }
}

impl<'a> Watching<'a> {
    pub fn start(pages: &'a Pages) -> Self {
        WATCHED.set(pages);
        Self(PhantomData)
    }
}

impl Drop for Watching<'_> {
    fn drop(&mut self) {
        WATCHED.set(std::ptr::null());
    }
}
