package hf

import (
	"strings"
	"testing"
)

func TestHostileIndexTakesLittleMemory(t *testing.T) {
	for want, text := range map[string]string{
		"the limit for an index": strings.Repeat(" ", maxIndexSize+1),
		"more entries than":      `{"weight_map": {` + strings.Repeat(`"a":"b",`, maxIndexEntries+1) + `"a":"b"}}`,
		"no weight_map":          `{"metadata": {"a": [` + strings.Repeat("{},", 1<<16) + "{}]}}",
	} {
		var err error
		data := []byte(text)
		allocations := testing.AllocsPerRun(1, func() { _, err = parseIndex(data) })
		if err == nil || !strings.Contains(err.Error(), want) || allocations > 100 {
			t.Errorf("got %v after %v allocations, want %q", err, allocations, want)
		}
	}
}

func FuzzIndex(f *testing.F) {
	f.Add([]byte(`{"metadata": {"total_size": 4}, "weight_map": {"a": "model-00001-of-00001.safetensors"}}`))
	f.Add([]byte("\uFEFF" + `{"weight_map": {"a": "./b/../c", "d": null}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		weightMap, err := parseIndex(data)
		if (err == nil) != (len(weightMap) > 0) {
			t.Errorf("got %v and %v", weightMap, err)
		}
	})
}
