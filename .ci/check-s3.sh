#!/usr/bin/env bash
# Runs the store's suite and real conversions against SeaweedFS, which it starts on 127.0.0.1.
#
#     .ci/check-s3.sh WEED
set -euo pipefail
weed=$1
port=18333
work=$(mktemp -d)
server=
trap '[ -z "$server" ] || { kill -9 "$server"; wait "$server" || true; } 2>/dev/null; rm -rf "$work"' EXIT

unset "${!AWS_@}"
export AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=testtest AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true \
	AWS_ENDPOINT_URL=http://127.0.0.1:$port AWS_CONFIG_FILE=/dev/null AWS_SHARED_CREDENTIALS_FILE=/dev/null HF_ENDPOINT=http://127.0.0.1:$port

mkdir "$work/data"
echo '{"identities":[{"name":"test","credentials":[{"accessKey":"test","secretKey":"testtest"}],"actions":["Admin","Read","Write","List"]}]}' >"$work/s3.json"
(cd "$work" && exec "$weed" server -dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
	-master.port=19333 -volume.port=19080 -filer.port=19888 -master.volumeSizeLimitMB=256 -volume.max=64 \
	-s3 -s3.port=$port -s3.port.iceberg=0 -s3.iam=false -s3.config=s3.json) >"$work/log" 2>&1 &
server=$!

go build -o "$work/moeckpt" ./cmd/moeckpt
MOECKPT_TEST_S3_PORT=$port go test -count 1 ./internal/store/s3 -run ConformanceOfAServer || { tail "$work/log" >&2 && exit 1; }

cd "$work"
# About 100 MB, so that files have several parts.
cat >config.json <<-'JSON'
	{"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 16384,
	 "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4,
	 "head_dim": 64, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512, "norm_topk_prob": true}
JSON
./moeckpt synth model --like config.json --quiet

# same SRC DST COMMAND... checks DST against its moeckpt.json, and that against what the command makes of SRC.
same() {
	./moeckpt check "$2" >/dev/null
	./moeckpt "${@:3}" "$1" "$2" --resume --quiet
}

echo "to S3, and replaced by another layout in two parts"
./moeckpt convert model s3://bucket/model --to hf --verify --device cpu --quiet
same model s3://bucket/model convert --to hf
./moeckpt convert s3://bucket/model s3://bucket/out --to megatron-dist --quiet
for part in 1 0; do
	./moeckpt convert s3://bucket/model s3://bucket/out --to megatron --tp 2 --ep 2 --part $part/2 --overwrite --verify --device cpu --quiet
done
same model s3://bucket/out convert --to megatron --tp 2 --ep 2

echo "back to the disk"
./moeckpt convert s3://bucket/out back --to hf --quiet
./moeckpt diff model back >/dev/null

echo "killed, and resumed"
for seconds in 0.2 0.4 0.6 0.9; do
	timeout --foreground --signal KILL $seconds ./moeckpt convert model s3://bucket/killed --to megatron-dist --resume --quiet || [ $? = 137 ]
done
./moeckpt convert model s3://bucket/killed --to megatron-dist --resume --quiet
same model s3://bucket/killed convert --to megatron-dist
