//! The scull command.
