package model_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func fixtureBytes(t testing.TB, name string) []byte {
	return must.Get(os.ReadFile(filepath.Join(fixtures.Path(t, name), "config.json")))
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
	return must.Get(model.ParseConfig(must.Get(json.Marshal(keys))))
}

func randomModel(t testing.TB, family, edits string) *model.Model {
	return must.Get(model.Random(fixtureConfig(t, family, edits), 0, 1))
}

func stored(v shard.Value) []byte { return must.Get(shard.Load(v, v.DType())).Data }

func floats(v shard.Value) []float32 {
	values := make([]float32, v.Shape().Elements())
	must.Get(binary.Decode(must.Get(shard.Load(v, tensor.F32)).Data, binary.LittleEndian, values))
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
