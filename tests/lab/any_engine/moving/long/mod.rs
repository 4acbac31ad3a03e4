mod dirty_set;
mod failing;
mod refusals;
mod upgrading;
