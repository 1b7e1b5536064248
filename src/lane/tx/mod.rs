//! The way out: [`read`] and [`route`] take packets from the TUN to [`TxQueues`], and [`send`]
//! takes messages from there to the devices.

mod cells;
mod codel;
mod flows;
mod lone_flow;
mod packet;
mod queues;
mod read;
mod route;
mod send;
mod steer;
#[cfg(test)]
mod tests;

pub(super) use flows::FlowKey;
pub(super) use lone_flow::LoneFlow;
pub(super) use queues::{Message, TxQueues};
