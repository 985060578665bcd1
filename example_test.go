package moeckpt_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func ExampleConvert() {
	dir, _ := os.MkdirTemp("", "example")
	defer os.RemoveAll(dir)

	summary, err := moeckpt.Convert(context.Background(), "testdata/qwen3_moe", filepath.Join(dir, "out"), moeckpt.ConvertOptions{
		To:     "megatron",
		Grid:   layouts.Grid{TP: 2, PP: 2, EP: 4, ETP: 1},
		Verify: true,
	})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(summary.Destination.Grid, summary.Verification.OK())
	// Output: TP2 PP2 VPP1 EP4 ETP1 true
}

func ExampleInspect() {
	found, err := moeckpt.Inspect(context.Background(), "testdata/qwen3_moe", moeckpt.OpenOptions{})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(found.Family, found.Parameters, found.Architecture.ValidEP)
	// Output: qwen3_moe 112672 [1 2 4 8]
}

func ExampleVerify() {
	report, err := moeckpt.Verify(context.Background(), "testdata/qwen3_moe", "", moeckpt.VerifyOptions{
		Expect: "testdata/qwen3_moe/expected.safetensors",
	})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(report.OK())
	// Output: true
}

func ExampleDiff() {
	ctx := context.Background()
	dir, _ := os.MkdirTemp("", "example")
	defer os.RemoveAll(dir)
	a, b := filepath.Join(dir, "a"), filepath.Join(dir, "b")
	for seed, path := range []string{a, b} {
		if _, err := moeckpt.Synth(ctx, path, moeckpt.SynthOptions{Like: "tiny", Seed: uint64(seed)}); err != nil {
			log.Panic(err)
		}
	}

	report, err := moeckpt.Diff(ctx, a, b, moeckpt.OpenOptions{})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(report.OK())
	// Output: false
}

// A parameter reads the same whichever layout and grid it is stored in.
func ExampleOpen() {
	checkpoint, err := moeckpt.Open(context.Background(), "testdata/qwen3_moe", moeckpt.OpenOptions{})
	if err != nil {
		log.Panic(err)
	}
	defer checkpoint.Close()

	gate := model.Param{Role: model.Gate, Layer: 3, Expert: 5}
	block, err := shard.Load(checkpoint.Model.Values[gate.String()], tensor.F32)
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(gate, block.Shape)
	// Output: layer 3 expert 5 gate [24 32]
}
