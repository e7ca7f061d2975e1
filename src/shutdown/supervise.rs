//! Runs one server, worker or task, and acts on how it ends.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::inner::Inner;
use super::parts::registry::{Registration, Role};
use super::parts::task::Task;
use crate::drain::{Link, LinkKind, Tracked, WorkKind};
use crate::report::cause::Cause;
use crate::report::entries::HookOutcome;

/// Fields drop in order, so a part counts as ended only once its future is gone.
struct Running {
    future: BoxFuture<'static, HookOutcome>,
    _registration: Registration,
}

pub(super) fn spawn(inner: &Arc<Inner>, name: String, role: Role, task: Task) {
    let Task { future, vital, stage } = task;
    let guard = match (role == Role::Task).then(|| stage.as_ref().unwrap_or(&inner.drain).guard()) {
        None => None,
        Some(Ok(guard)) => Some(guard.named((WorkKind::Task, name.clone().into()))),
        Some(Err(_)) => {
            return inner.fail(&name, "never ran: the drain was over when it was added");
        }
    };
    // Maintenance does not wait for a resident. `Tracked` drops the link before the guard.
    let resident = guard.as_ref().map(|guard| Link::new(guard.state(), LinkKind::Resident));
    let registration = inner.parts.register(name.clone(), role);
    let (id, owner) = (registration.id, Arc::downgrade(inner));
    let running = Running { future, _registration: registration };

    let supervised = async move {
        let (_resident, mut running) = (resident, running);
        let outcome = running.future.as_mut().await;
        let Some(owner) = owner.upgrade() else { return };
        let error = match outcome.error() {
            Some(error) => error,
            None if role.may_end_early() || owner.drain.state().status().is_stopping() => return,
            None => "ended by itself".to_owned(),
        };
        owner.fail(&name, &error);
        // This comes first, so that a stop with no other server knows that it needs no delay.
        drop(running);
        if vital {
            owner.begin(Cause::Failed(name));
        }
    };
    match guard {
        Some(guard) => {
            let tracked = Tracked::new(supervised, guard);
            inner.parts.spawn(id, Box::pin(async { _ = tracked.await }));
        }
        None => inner.parts.spawn(id, Box::pin(supervised)),
    }
}
