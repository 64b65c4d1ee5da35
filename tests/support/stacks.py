"""Looks into a stack's Redis and S3 from outside inferq."""

import functools

import boto3
import redis


@functools.cache
def _s3(endpoint, secret):
    return boto3.client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="inferq", aws_secret_access_key=secret
    )


def s3_of(stack):
    return _s3(stack.settings.s3_endpoint, stack.settings.aws_secret_access_key)


def redis_of(stack):
    return redis.Redis.from_url(stack.settings.redis_url, protocol=2)


def read_object(stack, uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return s3_of(stack).get_object(Bucket=bucket, Key=key)["Body"].read()


def bucket_keys(stack, prefix=""):
    pages = s3_of(stack).get_paginator("list_objects_v2").paginate(Bucket="inferq", Prefix=prefix)
    return {each["Key"] for page in pages for each in page.get("Contents", [])}
