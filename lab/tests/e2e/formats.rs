//! What a release wrote is still read, and what it printed is still printed.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use rctun_lab::{Config, Daemon, Host, PATIENCE, Release, Report, eventually, in_parallel};
use serde_json::Value;

use crate::harness::scenarios;
use crate::operator::locally;
use crate::support::{FOLDER, KEY_FILE, give_keys, is_native, mentions, ping_both, quiet, refused};

scenarios![
    NATIVE Released(released_files_load),
    EVERY Released(what_the_released_init_wrote_runs),
    EVERY Released(no_json_field_or_metric_is_gone),
];

/// The commits whose config and key files must open in every later version.
const STORED_BY: [&str; 2] = ["4b4b51e", "81e5da7"];

/// Each example and fixture of those commits reads as the release reads it, after the migration.
fn released_files_load(a: &Host, _: &Host, release: &Release) -> Result<()> {
    let git = |command: &str| locally(Path::new("."), &format!(r#"git -C "$CHECKOUT" {command}"#));
    let new_key = a.run(&format!("{} genkey", release.program))?;
    for commit in STORED_BY {
        let read = |file: &str| git(&format!("show {commit}:{file}"));
        let files = git(&format!("ls-tree -r --name-only {commit} etc tests/fixtures"))?;
        let configs = Vec::from_iter(files.lines().filter(|file| file.ends_with(".toml")));
        ensure!(configs.len() >= 2, "{commit} has only {configs:?}");
        for keys in [&read("tests/fixtures/rotation.keys")?, &new_key] {
            give_keys(a, &[keys])?;
            for file in &configs {
                let text = read(file)?.replace("/etc/rctun/cluster.key", KEY_FILE);
                for text in [text.replace("#key-file", "key-file"), text] {
                    a.run("rm -rf etc")?;
                    a.put("etc/rct0.toml", text)?;
                    // The first line counts the peers and the keys.
                    let before = a.run(&format!("{FOLDER} {} check rct0", release.program))?;
                    let after = a.run(&format!("{FOLDER} rctun migrate; rctun check rct0"))?;
                    mentions(&after, &before)?;
                }
            }
        }
    }
    Ok(())
}

fn what_the_released_init_wrote_runs(a: &Host, b: &Host, release: &Release) -> Result<()> {
    let transport = if is_native(a) { "tcp" } else { "rdma" };
    let init = |host: &Host, peer: &Host, more| {
        host.run(&format!(
            "{FOLDER} {} init --address {}/24,{}/64 --peer {},{}@{} --transport {transport} {more}",
            release.program,
            host.tunnel(),
            host.tunnel6(),
            peer.tunnel(),
            peer.tunnel6(),
            peer.address(0),
        ))
    };
    init(a, b, String::new())?;
    give_keys(b, &[&a.run("cat etc/rct0.key")?])?;
    init(b, a, format!("--key-file {KEY_FILE}"))?;
    let run = format!("{FOLDER} exec rctun run rct0 >>rctun.log 2>&1");
    let _daemons = [a.spawn(&run)?, b.spawn(&run)?];
    in_parallel([a, b], |host| host.run("rctun wait rct0"))?;
    ping_both(a, b)?;
    Report::parse(&a.run("rctun status rct0 --json")?)?.expect("/authenticated", true)
}

fn no_json_field_or_metric_is_gone(a: &Host, b: &Host, release: &Release) -> Result<()> {
    let released = all_printed(a, b, &release.program, "rctun")?;
    let present = all_printed(a, b, "rctun", &release.program)?;
    let gone: Vec<_> = released.difference(&present).collect();
    ensure!(gone.is_empty(), "no longer printed: {gone:#?}");
    Ok(())
}

/// Every field and metric that `program` prints on a, about its own daemon, with `other` on b.
fn all_printed(a: &Host, b: &Host, program: &str, other: &str) -> Result<BTreeSet<String>> {
    let start = |host, program| {
        let config = quiet(host, Config::mesh(host, [a, b]));
        Daemon::start_program(host, program, config.tuning("lanes", 1))
    };
    let mut daemons = [start(a, program)?, start(b, other)?];
    daemons.iter().try_for_each(Daemon::wait_up)?;
    ping_both(a, b)?;
    // A peer's drops are printed only once there is one.
    refused(b, &format!("ping -n -c 1 -W 0.1 -I {} {}", b.address(0), a.tunnel()))?;
    daemons[0].wait_for("a drop", |status| status.expect("/peers/0/drops/foreign_source", 1))?;
    // So is its round trip, which a lane reports with its next timer.
    daemons[0].wait_for("a round trip", |status| {
        ensure!(status.at("/peers/0/round_trip_seconds")?.is_number(), "none is measured");
        Ok(())
    })?;
    let server = b.spawn(&format!("exec {other} bench --server"))?;
    eventually("the server", || mentions(&server.peek()?.stdout, "Listening"))?;

    let mut printed = BTreeSet::new();
    note_metrics(&a.run(&format!("{program} metrics"))?, &mut printed);
    let doctor = format!("doctor {}", Daemon::FILE);
    for command in ["status", "status rct0", &doctor, "bench b --seconds 0.2"] {
        let output = a.try_run(&format!("{program} {command} --json"), PATIENCE)?;
        let json = Report::parse(&output.stdout)?;
        printed.insert(format!("{command} exits with {:?}", output.code));
        note_fields(&json, &format!("{command}: "), &mut printed);
    }
    for known in
        ["status rct0: /peers/*/connections/*/credits is a number", "# TYPE rctun_up gauge"]
    {
        ensure!(printed.contains(known), "no {known:?} in {printed:#?}");
    }
    daemons.iter_mut().try_for_each(Daemon::stop)?;
    Ok(printed)
}

/// Notes the path of each field, and its type.
fn note_fields(value: &Value, path: &str, printed: &mut BTreeSet<String>) {
    printed.insert(path.into());
    let kind = match value {
        // Whether these have a value is down to the order in which the daemons came up.
        _ if path.contains("/last_") => return,
        Value::Object(fields) => {
            for (name, field) in fields {
                note_fields(field, &format!("{path}/{name}"), printed);
            }
            "an object"
        }
        Value::Array(items) => {
            items.iter().for_each(|item| note_fields(item, &format!("{path}/*"), printed));
            "a list"
        }
        Value::Null => return,
        Value::Bool(_) => "true or false",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
    };
    printed.insert(format!("{path} is {kind}"));
}

/// Notes each metric's type, and each of its labels with its values.
fn note_metrics(page: &str, printed: &mut BTreeSet<String>) {
    printed.extend(page.lines().filter(|line| line.starts_with("# TYPE")).map(String::from));
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    for (name, labels) in samples.filter_map(|line| line.rsplit_once('}')?.0.split_once('{')) {
        for label in labels.split(',') {
            let label = if label.starts_with("version=") { "version" } else { label };
            printed.insert(format!("{name} has {label}"));
        }
    }
}
