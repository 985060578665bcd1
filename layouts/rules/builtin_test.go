package rules_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
)

var (
	byEight = set{"multiple_of": "8"}

	mambaFixtures = map[string]route{
		"tp/ws3-uneven":     {to: "mamba-tp", grid: layouts.Grid{TP: 3}, set: byEight},
		"tp/ws2-embeddings": {to: "mamba-tp", grid: layouts.Grid{TP: 2}},
	}
	popxlFixtures = map[string]layouts.Grid{
		"tp2d/bloom-2x2": {TP: 2, TP2: 2}, "tp2d/bloom-3x2": {TP: 3, TP2: 2}, "tp2d/bloom-4x1": {TP: 4, TP2: 1},
	}
)

func TestMambaFixtures(t *testing.T) {
	for name, split := range mambaFixtures {
		t.Run(name, func(t *testing.T) {
			fixture := fixtures.Path(t, name)
			out := split.run(t, filepath.Join(fixture, "logical.safetensors"))
			for rank := range split.grid.TP {
				file := fmt.Sprintf("rank%d.pt", rank)
				wantSame(t, read(t, out, file), read(t, fixture, file))
			}
			merged := route{from: "mamba-tp", to: "hf", set: split.set}.run(t, fixture)
			wantSame(t, readHF(t, merged), read(t, fixture, "logical.safetensors"))
		})
	}
}

func TestPopxlFixtures(t *testing.T) {
	bloom := fixtures.Path(t, "hf/bloom")
	whole, embedding := readHF(t, bloom), stateDict{}
	for name, block := range whole {
		if strings.Contains(name, "word_embeddings") {
			embedding[name] = block
		}
	}
	for name, grid := range popxlFixtures {
		t.Run(name, func(t *testing.T) {
			fixture := fixtures.Path(t, name)
			out := route{to: "popxl-2d", grid: grid}.run(t, bloom)
			wantSame(t, read(t, out, "embedding.safetensors"), read(t, fixture, "embedding.safetensors"))
			wantSame(t, readHF(t, route{to: "hf"}.run(t, out)), whole)

			for _, merge := range []route{
				{from: "popxl-2d", to: "hf", set: set{"vocab_size": "203"}},
				{from: "popxl-2d", to: "hf", config: filepath.Join(bloom, "config.json")},
			} {
				wantSame(t, readHF(t, merge.run(t, fixture)), embedding)
			}
		})
	}
}

func TestPopxlKeepsNamesWithoutPrefix(t *testing.T) {
	bare := stateDict{}
	for name, block := range readHF(t, fixtures.Path(t, "hf/bloom")) {
		bare[strings.TrimPrefix(name, "transformer.")] = block
	}
	out := route{to: "popxl-2d", grid: layouts.Grid{TP: 2, TP2: 2}}.run(t, sourceFile(t, bare))
	wantSame(t, readHF(t, route{to: "hf"}.run(t, out)), bare)
}

func TestReshardChainWithEmptyRanks(t *testing.T) {
	fixture := fixtures.Path(t, "tp/ws3-uneven")
	dir := route{from: "mamba-tp", grid: layouts.Grid{TP: 5}, set: byEight}.run(t, fixture)
	dir = route{grid: layouts.Grid{TP: 9}}.run(t, dir)
	if rows := read(t, dir, "rank8.pt")["fc1.weight"].Shape[0]; rows != 0 {
		t.Errorf("7 units on 9 ranks leave the last with %d rows", rows)
	}
	dir = route{grid: layouts.Grid{TP: 2}, set: set{"multiple_of": "14"}}.run(t, dir)
	if rows := read(t, dir, "rank0.pt")["fc1.weight"].Shape[0]; rows != 28 {
		t.Errorf("the first of 2 ranks has %d rows, want 2 units of 14", rows)
	}
	wantSame(t, readHF(t, route{to: "hf"}.run(t, dir)), read(t, fixture, "logical.safetensors"))
}

func TestReshardChainWithShardsOfPadding(t *testing.T) {
	bloom := fixtures.Path(t, "hf/bloom")
	dir := route{to: "popxl-2d", grid: layouts.Grid{TP: 3, TP2: 2}}.run(t, bloom)
	dir = route{grid: layouts.Grid{TP: 5}}.run(t, dir)
	dir = route{grid: layouts.Grid{TP: 8, TP2: 1}}.run(t, dir)
	weight := read(t, dir, "embedding.safetensors")["weight_1"]
	if last := weight.Data[len(weight.Data)/8*7:]; strings.Trim(string(last), "\x00") != "" {
		t.Error("the last of 8 shards of 32 rows holds some of 203 words")
	}
	dir = route{grid: layouts.Grid{TP: 2, TP2: 4}}.run(t, dir)
	wantSame(t, readHF(t, route{to: "hf"}.run(t, dir)), readHF(t, bloom))
}

func TestMergeRefuses(t *testing.T) {
	remove := func(name string) func(*testing.T, string) {
		return func(t *testing.T, dir string) { must.OK(t, os.Remove(filepath.Join(dir, name))) }
	}
	shiftOffset := func(t *testing.T, dir string) {
		tensors := read(t, dir, "embedding.safetensors")
		tensors["offset"].Data[4]++
		writeSafetensors(t, filepath.Join(dir, "embedding.safetensors"), tensors)
	}
	swapRanks := func(t *testing.T, dir string) {
		for _, move := range [][2]string{{"rank0.pt", "spare"}, {"rank1.pt", "rank0.pt"}, {"spare", "rank1.pt"}} {
			must.OK(t, os.Rename(filepath.Join(dir, move[0]), filepath.Join(dir, move[1])))
		}
	}
	for name, c := range map[string]struct {
		fixture, from string
		set           set
		damage        func(*testing.T, string)
		want          string
	}{
		"another multiple": {"tp/ws3-uneven", "mamba-tp", nil, nil, "--set multiple_of=1"},
		"middle rank lost": {"tp/ws3-uneven", "mamba-tp", byEight, remove("rank1.pt"), "rank1.pt is missing"},
		"last rank lost":   {"tp/ws3-uneven", "mamba-tp", set{"multiple_of": "8", "tp": "3"}, remove("rank2.pt"), "2 ranks along tp, but --set says 3"},
		"ranks swapped":    {"tp/ws2-embeddings", "mamba-tp", nil, swapRanks, "fc2.bias is missing"},
		"other rules":      {"tp/ws3-uneven", "popxl-2d", nil, nil, "no file is named like embedding.safetensors"},
		"no vocabulary":    {"tp2d/bloom-3x2", "popxl-2d", nil, nil, "give --set vocab_size=N"},
		"large vocabulary": {"tp2d/bloom-3x2", "popxl-2d", set{"vocab_size": "241"}, nil, "the shards have only 240"},
		"small vocabulary": {"tp2d/bloom-3x2", "popxl-2d", set{"vocab_size": "100"}, nil, "embedding.safetensors"},
		"wrong offset":     {"tp2d/bloom-3x2", "popxl-2d", set{"vocab_size": "203"}, shiftOffset, "start at [0 81 160]"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := fixtures.Copy(t, c.fixture)
			if c.damage != nil {
				c.damage(t, dir)
			}
			_, err := route{from: c.from, to: "hf", set: c.set}.try(t, dir)
			must.Fail(t, err, c.want)
		})
	}
}

func TestOurOutputMissesItsLastRank(t *testing.T) {
	dir := mambaFixtures["tp/ws3-uneven"].run(t, filepath.Join(fixtures.Path(t, "tp/ws3-uneven"), "logical.safetensors"))
	must.OK(t, os.Remove(filepath.Join(dir, "rank2.pt")))
	_, err := route{to: "hf"}.try(t, dir)
	must.Fail(t, err, "but moeckpt.json says 3")
}
