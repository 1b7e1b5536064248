//! Starts a lab, runs commands in it, and ends it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rctun_lab::{Host, Plan, Process, eventually_within, exit_code};

/// Starts guests or namespaces, runs the steps in order, and cleans up.
#[derive(Parser)]
struct Options {
    #[command(flatten)]
    plan: Plan,
    /// Seconds that a step may take
    #[arg(long, default_value_t = 90)]
    timeout: u64,
    /// After the steps, open a shell on host a
    #[arg(long)]
    shell: bool,
    /// 'a: SCRIPT' shows the script, runs it on host a and stops at a failure; 'a. SCRIPT' does so
    /// silently; 'a& SCRIPT' leaves it running. 'all' in place of 'a' is every host. $N is the
    /// host's number.
    steps: Vec<String>,
}

fn main() -> ExitCode {
    exit_code(run(&Options::parse()))
}

fn run(options: &Options) -> Result<()> {
    let lab = options.plan.start()?;
    let mut background = Vec::new();
    let limit = Duration::from_secs(options.timeout);
    let result = options
        .steps
        .iter()
        .try_for_each(|step| run_step(&lab.hosts, step, limit, &mut background));
    // First, because a host that has crashed can say nothing of its processes.
    if result.is_err() {
        for console in lab.hosts.iter().map(Host::console).filter(|text| !text.is_empty()) {
            eprintln!("{console}");
        }
    }
    for (host, process) in &background {
        let output = process.peek()?;
        if result.is_err() || !(output.stdout.is_empty() && output.stderr.is_empty()) {
            println!("\nIn the background on {}: {output}", host.name());
        }
    }
    if options.shell {
        println!("\nThis is host a. Leaving the shell ends the lab.");
        lab.hosts[0].shell()?;
    }
    result
}

fn run_step<'a>(
    hosts: &'a [Host],
    step: &str,
    limit: Duration,
    background: &mut Vec<(&'a Host, Process<'a>)>,
) -> Result<()> {
    let mark = step.find([':', '.', '&']).with_context(|| format!("'{step}' names no host"))?;
    let (name, mode, script) = (&step[..mark], &step[mark..=mark], step[mark + 1..].trim());
    let chosen: Vec<_> = hosts.iter().filter(|host| name == "all" || host.name() == name).collect();
    ensure!(!chosen.is_empty(), "'{step}': there is no host {name}");
    for host in chosen {
        let process = host.spawn(&format!("N={}; exec 2>&1; {script}", host.number()))?;
        match mode {
            "&" => background.push((host, process)),
            "." => {
                let output = process.wait(limit)?;
                ensure!(output.success(), "'{step}' failed on {}: {output}", host.name());
            }
            _ => {
                println!("\n{}# {script}", host.name());
                let code = follow(&process, limit)?;
                if code != 0 {
                    bail!("'{step}' failed on {} with exit code {code}", host.name());
                }
            }
        }
    }
    Ok(())
}

/// Prints whole lines of output as they come, and gives the exit code.
fn follow(process: &Process, limit: Duration) -> Result<i32> {
    let mut shown = 0;
    eventually_within(limit, "the step to end", || {
        let output = process.peek()?;
        let end = match output.code {
            Some(_) => output.stdout.len(),
            None => output.stdout.rfind('\n').map_or(0, |index| index + 1),
        };
        print!("{}", output.stdout.get(shown..end).unwrap_or_default());
        shown = end;
        output.code.context("it still runs")
    })
}
