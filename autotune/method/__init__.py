"""The method, as pure functions: a run's history, ranking and voting, and the certificate's policy."""
