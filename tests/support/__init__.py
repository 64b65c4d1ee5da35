"""What tests share: pictures, small models, an origin server, and ways to run and watch processes."""
