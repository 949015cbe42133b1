//! Handles every request that has a body but generates nothing.

use std::sync::Arc;

use axum::extract::Request;

use super::body::{Received, parse};
use super::caller::Caller;
use crate::Proxy;
use crate::api::error::Result;
use crate::api::fields::Fields;
use crate::api::lookups::Lookup;

/// Reads the body, and answers it on a blocking thread.
pub async fn look_up<T: Send + 'static>(
    proxy: Arc<Proxy>,
    request: Request,
    answer: fn(Lookup) -> Result<T>,
) -> Result<T> {
    let (caller, shared) = (Caller::of(&request), proxy.clone());
    let Received { bytes, share } = proxy.bodies.receive(request, proxy.client_timeout).await?;
    let work = proxy.lanes.tokenising(bytes.len(), false).run(move || {
        let _share = share;
        let fields = Fields::new(parse(bytes)?, &[]);
        answer(Lookup { proxy: &shared, fields, private_salt: &|asked| caller.salt(asked) })
    });
    work.await
}
