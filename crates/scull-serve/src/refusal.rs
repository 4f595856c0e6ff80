//! Why a request gets no result. Each protocol has its own form for it.

use axum::http::StatusCode;
use scull::ErrorKind;

#[derive(Clone, Debug)]
pub struct Refusal {
    pub status: StatusCode,
    /// For the client alone, since it may quote the request.
    pub message: String,
}

pub type Outcome<T> = Result<T, Refusal>;

/// A message quotes no more of a request than fits in a gRPC header.
const MAX_CHARACTERS: usize = 600;

/// Returns a [`Refusal`] with a status of that name.
macro_rules! refuse {
    ($status:ident, $($text:tt)*) => {
        return Err($crate::refusal::Refusal::new(axum::http::StatusCode::$status, format_args!($($text)*)))
    };
}
pub(crate) use refuse;

impl Refusal {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string().chars().take(MAX_CHARACTERS).collect() }
    }

    pub fn bad(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// For work whose thread panicked.
    pub fn lost(_: impl std::error::Error) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request failed unexpectedly")
    }
}

impl From<scull::Error> for Refusal {
    fn from(error: scull::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Device => StatusCode::INTERNAL_SERVER_ERROR,
            ErrorKind::Memory => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        Self::new(status, error)
    }
}
