//! Checks of a running daemon's keys against its peers', so that a change of key cuts no node off.

use super::{Level, Report, some_names};
use crate::config::Fingerprint;
use crate::daemon::status::{Peer, PeerState, Status};

/// `in_file` are the keys that a reload would load, if the file can be read.
pub(super) fn examine(report: &mut Report, status: &Status, in_file: Option<&[Fingerprint]>) {
    let own = &status.key_fingerprints;
    let is_there = |peer: &&Peer| !matches!(peer.state, PeerState::Down | PeerState::Left);
    let (known, unknown): (Vec<_>, Vec<_>) =
        status.peers.iter().partition(|it| is_there(it) && !it.key_fingerprints.is_empty());
    let select = |test: &dyn Fn(&[Fingerprint]) -> bool| {
        some_names(known.iter().copied().filter(|peer| test(&peer.key_fingerprints)))
    };

    if let Some(new) = in_file.filter(|new| new != own)
        && let Some(names) = select(&|theirs| !theirs.iter().any(|key| new.contains(key)))
    {
        let text = format!(
            "a reload would cut this node off from {names}: the edited key file has none of the \
             keys there"
        );
        report.flag(
            Level::Problem,
            text,
            "keep the old key in the file until every node has the new one",
        );
    }
    for key in own.iter().filter(|_| own.len() > 1) {
        if let Some(names) = select(&|theirs| theirs == [*key]) {
            let text = format!(
                "a change of key is unfinished: removing key {key} would cut off {names}, where \
                 it is the only key"
            );
            let fix = format!(
                "if {key} is the old key, first add the new one there and reload; otherwise \
                 remove the old one here"
            );
            report.flag(Level::Warning, text, fix);
        }
    }
    if let [key] = own[..]
        && let Some(names) = select(&|theirs| theirs.len() > 1)
    {
        let text = format!(
            "a change of key is unfinished: this node has only key {key}, and is cut off if that \
             is removed from {names}"
        );
        let fix = format!(
            "if {key} is the old key, add the new one here and reload; otherwise remove the old \
             one there"
        );
        report.flag(Level::Warning, text, fix);
    }
    if let Some(names) = some_names(unknown.into_iter()).filter(|_| own.len() > 1) {
        let text = format!("this node has two keys, and cannot see the keys of {names}");
        report.flag(
            Level::Warning,
            text,
            "make sure that the new key is there before you remove the old one",
        );
    }
}
