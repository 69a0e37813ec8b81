//! Lets the other tasks of a thread go first.

use std::future::poll_fn;
use std::task::Poll;

/// Goes to the back of the run queue. Tokio's `yield_now` would also poll the sockets, at a system call each time.
pub async fn let_others_run() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
