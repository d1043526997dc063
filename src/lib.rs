//! A distributed quota service for third-party APIs. `docs/architecture.md` describes the layers.

pub mod cli;
pub mod config;
pub mod domain;
pub mod gateway;
pub mod observability;
pub mod server;
pub mod service;
pub mod store;
pub mod transport;
