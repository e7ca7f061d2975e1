//! The checker as people run it, on a service whose flaws are known.

mod deploys;
mod findings;
mod manners;
mod no_verdict;
mod requests;
mod rig;
