//! How a command fails: one message, and an exit status from sysexits.h.

use std::fmt::Display;
use std::io::ErrorKind;
use std::process::ExitCode;

use super::select;
use crate::daemon::socket;
use crate::{config, host};

pub type Outcome = Result<(), Failure>;

#[derive(Clone, Copy)]
pub enum Exit {
    Usage = 64,
    Unavailable = 69,
    Software = 70,
    Os = 71,
    CantCreate = 73,
    Io = 74,
    TempFail = 75,
    NoPermission = 77,
    Config = 78,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Display) -> Self {
        Self { exit, message: message.to_string() }
    }

    pub(super) fn cannot_create(path: &std::path::Path, error: &std::io::Error) -> Self {
        let why = match error.kind() {
            ErrorKind::PermissionDenied => "permission denied; run this as root".into(),
            ErrorKind::AlreadyExists => {
                "it exists; move it away first, as nothing is overwritten".into()
            }
            ErrorKind::NotFound => "its folder does not exist".into(),
            _ => error.to_string(),
        };
        Self::new(Exit::CantCreate, format!("cannot write {}: {why}", path.display()))
    }

    /// For a daemon's response that is neither the answer to a request to `act` nor its failure.
    pub(super) fn unexpected(response: &socket::Response, act: &str) -> Self {
        match response {
            socket::Response::Denied => Self::new(
                Exit::NoPermission,
                format!("only root and the daemon's own user may {act}"),
            ),
            _ => Self::new(Exit::Io, "the daemon answered something else"),
        }
    }
}

impl From<config::Error> for Failure {
    fn from(error: config::Error) -> Self {
        Self::new(if error.is_denied() { Exit::NoPermission } else { Exit::Config }, error)
    }
}

impl From<host::Error> for Failure {
    fn from(error: host::Error) -> Self {
        use host::Error as E;
        let exit = match error {
            E::NoDevice(_) | E::InUse(_) => Exit::Unavailable,
            E::NotPermitted(_) | E::MayNotEnter(_) => Exit::NoPermission,
            E::NameTaken(_)
            | E::NoIpv6 { .. }
            | E::NoNamespace { .. }
            | E::Loop { .. }
            | E::RouteTaken { .. } => Exit::Config,
            E::Deleted(_) | E::System { .. } => Exit::Os,
        };
        Self::new(exit, error)
    }
}

impl From<socket::Error> for Failure {
    fn from(error: socket::Error) -> Self {
        use socket::Error::{Bind, Busy, Io, NotRunning, Running, Timeout};
        let exit = match &error {
            Bind(_, cause) | Io(_, cause) if cause.kind() == ErrorKind::PermissionDenied => {
                Exit::NoPermission
            }
            Bind(..) => Exit::CantCreate,
            Io(..) => Exit::Io,
            Running(_) => Exit::Unavailable,
            NotRunning(path) => {
                let advice = select::advice_for_absent(&socket::name(path));
                return Self::new(Exit::Unavailable, format!("{error}; {advice}"));
            }
            Timeout(_) | Busy(_) => Exit::TempFail,
        };
        Self::new(exit, error)
    }
}
