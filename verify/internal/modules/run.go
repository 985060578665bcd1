package modules

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify/internal/outcome"
	"github.com/moeckpt/moeckpt/verify/internal/recording"
)

// defaultTokens is the length of a random input. Any one token meets every weight.
const defaultTokens = 8

// Options have the meanings of their namesakes in verify.Options, but only Tokens has a default.
type Options struct {
	Tokens, Jobs int
	Seed         uint64
	Expect       string
}

// Result is the outcome of one Module.
type Result struct {
	Name string
	// Error is that of the worst token.
	Error outcome.Measure
	// Problem says why the tensors could not be run at all.
	Problem string
}

// Run holds the modules against the tensors of an unsharded model, and against the recording if there is one.
func Run(ctx context.Context, modules []Module, unsharded shard.Values, o Options) ([]Result, error) {
	results := make([]Result, len(modules))
	err := workers.Each(ctx, o.Jobs, len(modules), func(i int) error {
		worst, err := moduleError(ctx, modules[i], unsharded, o)
		results[i], err = resultOf(modules[i].name(), worst, err)
		return err
	})
	if err != nil || o.Expect == "" {
		return results, err
	}
	recorded, err := againstRecording(modules, o)
	return append(results, recorded...), err
}

func moduleError(ctx context.Context, m Module, values shard.Values, o Options) (worst float64, err error) {
	whole, inputs, err := m.unsharded(values, cmp.Or(o.Tokens, defaultTokens), rand.New(rand.NewPCG(o.Seed, 0)))
	if err != nil {
		return 0, err
	}
	for in := range inputs {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		want, err := whole(in)
		if err != nil {
			return 0, err
		}
		got, err := m.forward(in)
		if err != nil {
			return 0, err
		}
		batch, err := worstToken(want.result, got.result)
		if err != nil {
			return 0, err
		}
		worst = max(worst, batch)
	}
	return worst, nil
}

// resultOf turns a misfit into a failed result, and passes other errors on.
func resultOf(name string, worst float64, err error) (Result, error) {
	if misfit := (misfitError{}); errors.As(err, &misfit) {
		return Result{name, outcome.Measure(math.NaN()), misfit.Error()}, nil
	}
	return Result{Name: name, Error: outcome.Measure(worst)}, err
}

// worstToken returns the greatest relative L2 error of a row, or NaN if a value is not finite.
func worstToken(want, got tokenRows) (worst float64, err error) {
	if len(want) != len(got) || want.width() != got.width() {
		return 0, misfitf("the ranks give an output of shape [%d %d], want [%d %d]", len(got), got.width(), len(want), want.width())
	}
	for token, row := range want {
		var difference, size float64
		for i, value := range row {
			difference, size = difference+(got[token][i]-value)*(got[token][i]-value), size+value*value
		}
		if difference != 0 {
			worst = max(worst, math.Sqrt(difference/size))
		}
	}
	return worst, nil
}

// againstRecording runs the modules one after another on the recorded input.
func againstRecording(modules []Module, o Options) ([]Result, error) {
	tables, in, err := readRecording(o.Expect)
	if err != nil {
		return nil, err
	}
	var results []Result
	for i, m := range modules {
		out, err := m.forward(in)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", o.Expect, err)
		}
		outputs := map[string]tokenRows{m.name() + ".output": out.inner}
		if out.inner == nil {
			// An embedding is recorded under the name of the module that holds its tables.
			outputs = map[string]tokenRows{m.name()[:strings.LastIndex(m.name(), ".")+1] + "output": out.result}
		}
		delete(outputs, "output")
		if i == len(modules)-1 {
			outputs["output"] = out.result
		}
		for _, name := range slices.Sorted(maps.Keys(outputs)) {
			if want, ok := tables[name]; ok {
				worst, err := worstToken(want, outputs[name])
				result, _ := resultOf("recorded "+name, worst, err) // worstToken fails only with a misfit
				results = append(results, result)
			}
		}
		in = input{values: out.result}
	}
	return results, nil
}

// readRecording returns a recording's activations by name, and its input.
func readRecording(path string) (map[string]tokenRows, input, error) {
	var in input
	blocks, err := recording.ReadTensors(path)
	if err != nil {
		return nil, in, err
	}
	tables := map[string]tokenRows{}
	for name, block := range blocks {
		t, err := recording.TableOf(block)
		if err != nil {
			return nil, in, fmt.Errorf("%s: %s: %w", path, name, err)
		}
		tables[name] = newTokenRows(t.Rows(), t.Cols)
		for i, value := range t.Values {
			tables[name][i/t.Cols][i%t.Cols] = float64(value)
			if name == "input_ids" {
				in.ids, in.positions = append(in.ids, int(value)), append(in.positions, i%t.Cols)
			}
		}
	}
	if in.values = tables["input"]; in.values == nil && in.ids == nil || tables["output"] == nil {
		return nil, in, fmt.Errorf("%s: a rule file's modules need a recording of input or input_ids, and output", path)
	}
	return tables, in, nil
}
