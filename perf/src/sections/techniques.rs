//! What each technique gains: rctun with it, against rctun without.

use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rctun::buffer::{Layout, Trim};
use rctun_lab::Fabric;

use super::ON_MEMORY;
use crate::contender::Contender::{Memory, MemoryWithoutIoUring, Rctun};
use crate::meter::STREAM;
use crate::report::Unit;
use crate::run::Run;

pub fn packing(run: &mut Run) -> Result<()> {
    let contenders = [
        ("packing on", Rctun(|config| config)),
        ("packing off", Rctun(|config| config.tuning("packing", false))),
    ];
    let [on, off] = run.race(contenders, [Unit::Kilopackets; 2], |link| {
        let small = link.datagrams("64")?;
        // The rest of one flood must not be in the way of the next.
        link.await_traffic()?;
        Ok([small, link.datagrams("1024,1024,2048,1024")?])
    })?;
    run.compare("64-byte UDP delivered", &on[0], &off[0]).at_least(2.0);
    run.compare("UDP of 1, 1, 2, 1 KiB delivered", &on[1], &off[1]).at_least(1.5);
    Ok(())
}

pub fn batching(run: &mut Run) -> Result<()> {
    let unpacked = ("packing off", Memory(|config| config.tuning("packing", false)));
    let contenders = [ON_MEMORY, unpacked, ("io_uring off", MemoryWithoutIoUring)];
    let units = [Unit::Kilopackets, Unit::CpuPerPacket];
    let [rctun, unpacked, plain] =
        run.race(contenders, units, |link| link.datagrams_and_cpu("64"))?;
    run.compare("64-byte UDP delivered", &rctun[0], &unpacked[0]);
    run.compare("64-byte UDP delivered", &rctun[0], &plain[0]);
    run.compare("CPU of the tunnel", &rctun[1], &plain[1]);
    Ok(())
}

pub fn lanes(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let contenders = [
            ("2 lanes", Memory(|config| config.tuning("lanes", 2))),
            ("1 lane", Memory(|config| config.tuning("lanes", 1))),
        ];
        let [[two], [one]] =
            run.race(contenders, [Unit::Gigabits], |link| Ok([link.parallel_streams("")?]))?;
        run.compare("Eight iperf streams", &two, &one);
        Ok(())
    })
}

pub fn buffers(run: &mut Run) -> Result<()> {
    run.under_each_congestion(|run| {
        let rctun = if run.hosts[0].plan().fabric == Fabric::Native { Memory } else { Rctun };
        let contenders = [
            ("send to fragments", rctun(|config| config)),
            ("send to a flat buffer", rctun(|config| config.tuning("scatter-entries", 1))),
            ("write", rctun(|config| config.tuning("bulk", "write"))),
            ("window of 16", rctun(|config| config.tuning("window", 16))),
        ];
        let [fragments, flat, write, narrow] =
            run.race(contenders, STREAM, |link| link.stream())?;
        for (index, measure) in ["iperf3", "CPU of the tunnel"].iter().enumerate() {
            run.compare(measure, &fragments[index], &flat[index]);
            run.compare(measure, &write[index], &fragments[index]);
            run.compare(measure, &narrow[index], &fragments[index]);
        }
        Ok(())
    })
}

/// What the trim replaces: a visit to each fragment's length, as a scatter list has them.
fn trim_by_loop(head: usize, fragments: &[usize], byte_len: usize) -> Trim {
    let mut trim = Trim { head_len: byte_len.min(head), used: 0, last_len: 0 };
    let mut left = byte_len - trim.head_len;
    for &fragment in fragments {
        if left == 0 {
            break;
        }
        (trim.used, trim.last_len) = (trim.used + 1, left.min(fragment));
        left -= trim.last_len;
    }
    trim
}

pub fn trim(run: &mut Run) -> Result<()> {
    let layout = black_box(Layout::new(4096, 32, 4096));
    let fragments = black_box(vec![layout.fragment(); layout.fragments()]);
    let by_loop = |len| trim_by_loop(layout.head(), &fragments, len);
    // Too many lengths for a branch predictor to learn.
    let mut random = fastrand::Rng::with_seed(1);
    for (measure, range) in
        [("Any length", 0..=65_536), ("64 KiB", 65_536..=65_536), ("1,500 bytes", 1500..=1500)]
    {
        let lengths: Vec<_> = (0..1 << 16).map(|_| random.usize(range.clone())).collect();
        ensure!(lengths.iter().all(|&len| layout.trim(len) == by_loop(len)), "the trims differ");
        let subjects = [("no loop", true), ("loop", false)];
        let [[direct], [looped]] = run.interleave(subjects, [Unit::Nanoseconds], |&direct| {
            Ok([if direct {
                time(&lengths, |len| layout.trim(len))
            } else {
                time(&lengths, by_loop)
            }])
        })?;
        run.compare(measure, &direct, &looped);
    }
    Ok(())
}

/// Nanoseconds for one call, after a pass to warm up.
fn time(lengths: &[usize], trim: impl Fn(usize) -> Trim) -> f64 {
    const SAMPLE: Duration = Duration::from_millis(10);
    let pass = || lengths.iter().map(|&len| black_box(trim(black_box(len)))).fold(0, |n, _| n + 1);
    pass();
    let (start, mut calls) = (Instant::now(), 0_u32);
    while start.elapsed() < SAMPLE {
        calls += pass();
    }
    start.elapsed().as_secs_f64() * 1e9 / f64::from(calls)
}
