//! The way out: [`read`] and [`route`] take packets from the TUN to [`TxQueues`], and [`send`]
//! takes messages from there to the devices.

mod cells;
mod codel;
mod crowd;
mod flood;
mod flows;
mod packet;
mod parked;
mod queues;
mod read;
mod route;
mod send;
mod store;
mod switch;
#[cfg(test)]
mod tests;

pub(super) use flows::FlowKey;
pub(super) use queues::{Message, TxQueues};
pub(super) use read::Reader;
pub(super) use route::RouterState;
