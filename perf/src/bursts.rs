//! Contenders that are all up at once, and take turns with short bursts. The machine's speed has
//! little time to drift within a round, so the ratios are far steadier than those of long streams.

use anyhow::Result;
use rctun_lab::traffic::listen;
use rctun_lab::{Process, Report};

use crate::contender::{Contender, Link};
use crate::meter::figure;
use crate::report::{Series, Unit};
use crate::run::Run;

/// A connection's hash decides its lanes, so one set of them must not decide the result.
const ROUNDS_OF_A_CONNECTION: usize = 10;

/// The flows of a burst: their name, and the options of `bursts client`.
pub type Pattern = (&'static str, &'static str);

pub const ONE_FLOW: Pattern = ("1 flow", "--up 1");
pub const EIGHT_FLOWS: Pattern = ("8 flows", "--up 8");
pub const BOTH_WAYS: Pattern = ("both ways beside a ping", "--up 1 --down 1 --ping");

/// What one contender gave for one pattern.
pub struct Bursts {
    pub rate: Series,
    /// Of the contender's processes.
    pub cpu: Series,
    /// Zero for a pattern without a ping.
    pub ping: Series,
}

struct Standing<'l, 'a> {
    link: &'l Link<'a>,
    port: u16,
    _server: Process<'a>,
    client: Option<Process<'a>>,
    bursts: usize,
}

impl<'l, 'a> Standing<'l, 'a> {
    fn new(link: &'l Link<'a>) -> Result<Self> {
        for (host, enter) in [(link.near, ""), (link.far, link.enter_far)] {
            host.run(&format!("{enter} sysctl -w net.ipv4.tcp_slow_start_after_idle=0"))?;
        }
        link.near.run("rm -f orders results; mkfifo orders results")?;
        let (_server, port) = link.serve("bursts serve")?;
        Ok(Self { link, port, _server, client: None, bursts: 0 })
    }

    fn burst(&mut self, options: &str) -> Result<[f64; 3]> {
        let Link { near, address, conditions, .. } = self.link;
        if self.bursts.is_multiple_of(ROUNDS_OF_A_CONNECTION) {
            self.client = None;
            let client = format!("exec bursts client {address}:{} {options}", self.port);
            self.client =
                Some(listen(near, &format!("{client} --orders orders --results results"))?);
        }
        self.bursts += 1;
        let before = self.link.own_cpu()?;
        let report = Report::parse(&near.run("echo >orders; echo \"$(<results)\"")?)?;
        let cpu = self.link.own_cpu()? - before;
        report.expect("/congestion", conditions.congestion.kernel_name())?;
        let gigabytes = figure(&report, "/bytes")? / 1e9;
        let ping = report.at("/ping_ms")?.as_f64().unwrap_or(0.0);
        Ok([8.0 * gigabytes / figure(&report, "/seconds")?, cpu / gigabytes, ping])
    }
}

impl Run<'_> {
    /// Starts each contender in a lab of its own. Returns, for each pattern, what each gave. Every
    /// build of `--against` runs the contenders that are rctun too, and adds rows of its own.
    pub fn bursts<const N: usize, const P: usize>(
        &mut self,
        contenders: [(&str, Contender); N],
        patterns: [Pattern; P],
    ) -> Result<[[Bursts; N]; P]> {
        let own = contenders.iter().map(|&(label, _)| (label.to_owned(), &self.overrides.programs));
        let mut entries = Vec::from_iter(own.map(|(label, it)| (label, it.as_deref())).zip(0..N));
        for build in &self.overrides.against {
            for (place, (label, _)) in contenders.iter().enumerate().filter(|it| it.1.1.is_rctun())
            {
                entries.push(((format!("{label} of {}", build.display()), Some(build)), place));
            }
        }
        let labs = entries.iter().map(|&((_, build), _)| self.section.start_lab(build));
        let labs = labs.collect::<Result<Vec<_>>>()?;
        let links = (entries.iter().zip(&labs))
            .map(|(&(_, place), lab)| contenders[place].1.start(&lab.hosts, self.conditions))
            .collect::<Result<Vec<_>>>()?;

        let mut all = Vec::new();
        for (pattern, options) in patterns {
            let subjects = (entries.iter().zip(&links))
                .map(|(((label, _), _), link)| Ok((label.as_str(), Standing::new(link)?)))
                .collect::<Result<_>>()?;
            let units = [Unit::Gigabits, Unit::CpuPerGigabyte, Unit::Milliseconds];
            let results = self.interleave_all(subjects, units, |it| it.burst(options))?;
            let mut results = Vec::from_iter(results.into_iter().map(|[rate, cpu, ping]| Bursts {
                rate,
                cpu,
                ping,
            }));
            for (other, &(_, place)) in results.split_off(N).iter().zip(&entries[N..]) {
                self.compare(&format!("Rate, {pattern}"), &other.rate, &results[place].rate);
                self.compare(&format!("CPU, {pattern}"), &other.cpu, &results[place].cpu);
            }
            all.push(crate::run::array(results));
        }
        links.into_iter().try_for_each(|link| link.stop().map(drop))?;
        Ok(crate::run::array(all))
    }
}
