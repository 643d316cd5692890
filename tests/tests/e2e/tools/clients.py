"""Ordinary uses of real SDKs, in a guest. Each argument names one, and none is given a credential."""

import asyncio
import hashlib
import io
import os
import sys
import urllib.request


def release(path):
    """The server sends its second word only after this, so the first must have come by itself."""
    urllib.request.urlopen("https://api.test/release" + path).read()


def use_openai():
    import openai

    client = openai.OpenAI(base_url="https://openai.test/v1", max_retries=0)
    messages = [{"role": "user", "content": os.environ["OPENAI_API_KEY"]}]
    for chunk in client.chat.completions.create(model="m", messages=messages, stream=True):
        print(chunk.choices[0].delta.content, end="")
        release("/v1/chat/completions")
    print()


def use_anthropic():
    import anthropic

    client = anthropic.Anthropic(base_url="https://anthropic.test", max_retries=0)
    messages = [{"role": "user", "content": "count"}]
    for event in client.messages.create(model="m", max_tokens=9, messages=messages, stream=True):
        print(event.delta.text, end="")
        release("/v1/messages")
    print()


def use_boto3():
    import boto3
    import botocore.config
    import botocore.exceptions

    config = botocore.config.Config(read_timeout=600)
    session = boto3.Session(region_name="us-east-1")
    s3 = session.client("s3", endpoint_url="https://s3.test", config=config)
    small, large = "from boto3/a b+c é=%2f.txt", "from boto3/large"
    content = os.urandom(9 << 20)
    s3.put_object(Bucket="bucket", Key=small, Body=b"small", Metadata={"note": "two  spaces"})
    s3.upload_fileobj(io.BytesIO(content), "bucket", large)
    listed = s3.list_objects_v2(Bucket="bucket", Prefix="from boto3/")["Contents"]
    assert [it["Key"] for it in listed] == [small, large], listed
    back = s3.get_object(Bucket="bucket", Key=large)["Body"].read()
    assert hashlib.md5(back).digest() == hashlib.md5(content).digest()
    print(s3.get_object(Bucket="bucket", Key=small)["Body"].read().decode())
    # Other services leave the body's hash to the gate. MinIO has one of them.
    sts = session.client("sts", endpoint_url="https://s3.test", config=config)
    try:
        sts.assume_role(RoleArn="arn:minio:iam:::role/none", RoleSessionName="test", Policy="not a policy")
    except botocore.exceptions.ClientError as error:
        print(error.response["Error"]["Code"])
    s3.delete_objects(Bucket="bucket", Delete={"Objects": [{"Key": small}, {"Key": large}]})


def use_websockets():
    import websockets

    async def talk():
        async with websockets.connect("wss://api.test/socket", open_timeout=None) as socket:
            print(await socket.recv())
            for message in ["short", os.urandom(60000)]:
                await socket.send(message)
                assert await socket.recv() == message

    asyncio.run(talk())


def use_grpc():
    import grpc

    channel = grpc.secure_channel("api.test:443", grpc.ssl_channel_credentials())
    reply, call = channel.unary_unary("/test.Echo/Say").with_call(b"said", wait_for_ready=True)
    print(reply.decode(), dict(call.trailing_metadata())["x-echo"])
    try:
        channel.unary_unary("/test.Echo/Other")(b"")
    except grpc.RpcError as error:
        print(error.code().name)


for name in sys.argv[1:]:
    globals()["use_" + name]()
