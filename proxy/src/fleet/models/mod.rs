//! The models of the fleet as a whole.

pub mod catalog;
pub mod lookup;
mod unserved;
