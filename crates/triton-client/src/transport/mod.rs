//! The gRPC connection to Triton, and the choice of a replica behind a load balancer.

pub mod connection;
pub mod grpc;
pub mod route;
