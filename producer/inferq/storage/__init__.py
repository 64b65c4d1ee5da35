"""All that inferq keeps in S3. `layout` names every key, and `s3` moves the bytes."""
