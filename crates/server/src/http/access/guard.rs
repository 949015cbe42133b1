//! The middleware that wraps every request. It runs before routing, so no route can miss it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::Method;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::keys::take_path_key;
use super::origins::{add_cors_headers, preflight};
use crate::api::error::ApiError;
use crate::http::body;
use crate::http::caller::{Caller, REQUEST_ID};
use crate::http::route_table::Paths;
use crate::{Proxy, playground};

pub async fn guard(
    State((proxy, paths)): State<(Arc<Proxy>, Arc<Paths>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let access = &proxy.access;
    let path_key = take_path_key(&mut request);
    let (has_key, user) = access.identify(request.headers(), path_key);
    let caller = Caller::new(&request, user);
    let (method, uri) = (request.method().clone(), request.uri().clone());
    request.extensions_mut().insert(caller.clone());
    let headers = request.headers();
    let host_check = if access.needs_key() { Ok(()) } else { access.check_host(headers) };
    let listed_origin = access.listed_origin(headers);
    let is_preflight = host_check.is_ok() && listed_origin.is_some() && method == Method::OPTIONS;
    let admitted = host_check.and_then(|()| match listed_origin {
        // The playground must load with no key, if only to ask for one.
        _ if playground::is_file(uri.path()) => Ok(()),
        Some(_) => access.check_key(&request, has_key),
        None => access.check_origin(headers).and_then(|()| access.check_key(&request, has_key)),
    });
    let mut response = if is_preflight {
        preflight(headers)
    } else if let Err(error) = admitted {
        body::discard(request.into_body().into_data_stream()).await;
        let response = error.into_response();
        proxy.metrics.count_response("refused", response.status());
        response
    } else {
        next.run(request).await
    };
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        proxy.refusals.refused(&caller, &method, &paths.redact(uri.path()), &error);
        error.use_dialect_format(uri.path(), &mut response);
    }
    let id = caller.request_id.parse().expect("an id is printable ASCII");
    response.headers_mut().insert(REQUEST_ID, id);
    if let Some(origin) = listed_origin {
        add_cors_headers(&mut response, origin);
    }
    response
}
