//! How the layer tells a stock HTTP/1 connection about a response.
//!
//! A stock server passes no value from a connection to its service. But hyper polls an HTTP/1 body in
//! the task that reads the socket, so an exchange looks its connection up by the task's id, and then
//! keeps the handle. Only this file relies on that.
//!
//! The look-up checks it, and fails unless the task reads exactly one connection. One that hears
//! nothing takes its request to be running and owed. So the stop gets slower, and loses nothing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
#[cfg(feature = "net")]
use std::{collections::HashMap, sync::LazyLock};

#[cfg(feature = "net")]
use tokio::task::{Id, try_id};

use crate::Guard;
use crate::sync::{Arc, Mutex};

/// What the layer tells a connection about a response that is not an ordinary one.
///
/// It travels in the response's extensions to a layer further out, and through the inbox of a stock
/// server's connection.
#[derive(Clone)]
pub(crate) enum Notice {
    /// Nothing waits for this response.
    Exempt,
    /// The response is ended when it is dismissed, and its client is owed no more than that.
    Endless,
    /// The request was refused or routed, perhaps in the middle of its upload.
    Refused,
    /// The connection now carries another protocol, and is work until it closes unless it is exempt.
    Upgraded(Option<Arc<Guard>>),
    /// The body has ended, though the server may not have written all of it yet.
    Ended,
    /// The body was cut, so the connection must not end in a way that looks deliberate.
    Cut,
}

#[cfg(feature = "net")]
static BY_TASK: LazyLock<Mutex<HashMap<Id, Vec<Arc<Notices>>>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Notices {
    any: AtomicBool,
    list: Mutex<Vec<Notice>>,
}

/// An exchange's end of the channel.
#[derive(Default)]
pub(super) struct Sender(Option<Arc<Notices>>);

impl Sender {
    pub(super) fn send(&mut self, notice: &Notice) {
        #[cfg(feature = "net")]
        if let (None, Some(task)) = (&self.0, try_id())
            && let Some([only]) = BY_TASK.lock().get(&task).map(Vec::as_slice)
        {
            self.0 = Some(only.clone());
        }
        if let Some(notices) = &self.0 {
            notices.list.lock().push(notice.clone());
            notices.any.store(true, Relaxed);
        }
    }
}

/// A connection's end of the channel.
#[cfg(feature = "net")]
#[derive(Default)]
pub(crate) struct Inbox {
    notices: Arc<Notices>,
    task: Option<Id>,
}

#[cfg(feature = "net")]
impl Inbox {
    /// Has the current task's exchanges find this inbox from now on.
    pub(crate) fn open(&mut self) {
        self.close();
        self.task = try_id();
        if let Some(task) = self.task {
            BY_TASK.lock().entry(task).or_default().push(self.notices.clone());
        }
    }

    pub(crate) fn close(&mut self) {
        let Some(task) = self.task.take() else { return };
        let mut by_task = BY_TASK.lock();
        let mut others = by_task.remove(&task).unwrap_or_default();
        others.retain(|notices| !Arc::ptr_eq(notices, &self.notices));
        if !others.is_empty() {
            by_task.insert(task, others);
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        !self.notices.any.load(Relaxed)
    }

    pub(crate) fn take(&mut self) -> Vec<Notice> {
        self.notices.any.store(false, Relaxed);
        std::mem::take(&mut self.notices.list.lock())
    }
}

#[cfg(feature = "net")]
impl Drop for Inbox {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(all(test, feature = "net"))]
mod tests {
    use super::*;

    async fn send_from_another_task(mut sender: Sender) -> Sender {
        tokio::spawn(async move { (sender.send(&Notice::Ended), sender).1 }).await.unwrap()
    }

    #[tokio::test]
    async fn only_a_task_with_one_connection_finds_it_and_the_handle_then_works_anywhere() {
        let test = async {
            let (mut first, mut second) = (Inbox::default(), Inbox::default());
            first.open();
            let mut sender = send_from_another_task(Sender::default()).await;
            second.open();
            sender.send(&Notice::Exempt);
            assert!(first.is_empty() && second.is_empty());

            drop(second);
            sender.send(&Notice::Exempt);
            send_from_another_task(sender).await;
            assert!(matches!(first.take()[..], [Notice::Exempt, Notice::Ended]));
            drop(first);
            assert!(!BY_TASK.lock().contains_key(&tokio::task::id()));
        };
        tokio::spawn(test).await.unwrap();
    }
}
