//! HTTP: connections, authentication, request bodies, routes and metrics.

pub mod access;
pub mod answer;
pub mod body;
pub mod caller;
pub mod embedded;
mod field_names;
pub mod lanes;
pub mod listener;
pub mod lookup;
pub mod metrics;
pub mod recent;
pub mod refusals;
pub mod route_table;
pub mod routes;
pub mod status;
