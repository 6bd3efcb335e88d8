"""The ops in plain torch: the readable definition that other back ends are compared with."""
