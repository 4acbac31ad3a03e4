//! Why a tenant has not done what it was asked to.

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The request makes no sense.
    #[error("{0}")]
    BadRequest(String),
    /// Nothing was changed.
    #[error("{0}")]
    Refused(String),
    /// The request may work a little later.
    #[error("{0}")]
    Busy(String),
    /// The guest has not done its part in time, and may still do it.
    #[error("{0}")]
    Late(String),
}

impl Failure {
    pub fn bad_request(cause: impl ToString) -> Self {
        Self::BadRequest(cause.to_string())
    }

    pub fn refusal(cause: impl ToString) -> Self {
        Self::Refused(cause.to_string())
    }

    pub fn busy(cause: impl ToString) -> Self {
        Self::Busy(cause.to_string())
    }

    pub fn late(cause: impl ToString) -> Self {
        Self::Late(cause.to_string())
    }
}
