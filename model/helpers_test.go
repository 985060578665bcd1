package model_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// must unwraps a call that the test does not expect to fail.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("error %v, want one with %q", err, word)
		}
	}
}

func fixtureBytes(t testing.TB, name string) []byte {
	return must(os.ReadFile(filepath.Join(fixtures.Path(t, name), "config.json")))
}

// absent stands for a key that an edit removes.
const absent = "(absent)"

// fixtureConfig returns the config of a Hugging Face fixture with the keys of a JSON object laid over it.
func fixtureConfig(t testing.TB, family, edits string) *model.Config {
	var keys map[string]any
	for _, text := range [][]byte{fixtureBytes(t, "hf/"+family), []byte("{" + edits + "}")} {
		if err := json.Unmarshal(text, &keys); err != nil {
			t.Fatal(err)
		}
	}
	for key, value := range keys {
		if value == absent {
			delete(keys, key)
		}
	}
	return must(model.ParseConfig(must(json.Marshal(keys))))
}

func randomModel(t testing.TB, family, edits string) *model.Model {
	return must(model.Random(fixtureConfig(t, family, edits), 0, 1))
}

func stored(v shard.Value) []byte { return must(shard.Load(v, v.DType())).Data }

func floats(v shard.Value) []float32 {
	values := make([]float32, v.Shape().Elements())
	must(binary.Decode(must(shard.Load(v, tensor.F32)).Data, binary.LittleEndian, values))
	return values
}

func wantSameModel(t *testing.T, got, want *model.Model) {
	t.Helper()
	if differences := got.Spec.Differences(want.Spec); differences != nil || len(got.Values) != len(want.Values) {
		t.Fatalf("%d values, want %d; differences: %v", len(got.Values), len(want.Values), differences)
	}
	for name, value := range want.Values {
		if other := got.Values[name]; other.DType() != value.DType() || !bytes.Equal(stored(other), stored(value)) {
			t.Errorf("%s differs", name)
		}
	}
}
