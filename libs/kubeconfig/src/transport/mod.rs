//! Connections to the API server: direct or through a proxy, with or without TLS.

mod address;
mod route;
mod socks;
mod stream;
mod tunnel;

pub use self::{route::Route, stream::Stream};
