//! A connection that is made again after any failure.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tower_drain::BoxError;

use crate::broker::{Reply, within};
use crate::settings::REPLY_TIMEOUT;

/// The clients' own pools keep a connection that has gone silent, or whose server has become a
/// replica, and neither would ever work again.
pub(crate) struct Reconnecting<C> {
    connect: Box<dyn Fn() -> Reply<'static, C> + Send + Sync>,
    timeout: Duration,
    open: Mutex<Option<Arc<C>>>,
}

impl<C> Reconnecting<C> {
    /// A call that has no answer within `timeout` has failed.
    pub(crate) fn new(
        timeout: Duration,
        connect: impl Fn() -> Reply<'static, C> + Send + Sync + 'static,
    ) -> Self {
        Self { connect: Box::new(connect), timeout, open: Mutex::new(None) }
    }

    pub(crate) async fn call<T, E, F>(&self, call: impl FnOnce(Arc<C>) -> F) -> Result<T, BoxError>
    where
        F: Future<Output = Result<T, E>>,
        E: Into<BoxError>,
    {
        let used = self.get().await?;
        let reply = within(self.timeout, call(used.clone())).await;
        if reply.is_err() {
            self.open.lock().await.take_if(|open| Arc::ptr_eq(open, &used));
        }
        reply
    }

    pub(crate) async fn get(&self) -> Result<Arc<C>, BoxError> {
        let mut open = self.open.lock().await;
        if let Some(connection) = &*open {
            return Ok(connection.clone());
        }
        let connection = within(REPLY_TIMEOUT, (self.connect)()).await?;
        Ok(open.insert(Arc::new(connection)).clone())
    }
}
