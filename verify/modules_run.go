package verify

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

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// moduleTokens is the default length of a random input. Any one token meets every weight.
const moduleTokens = 8

// ModuleResult is the outcome of one Module on one subject's ranks.
type ModuleResult struct {
	Name string `json:"name"`
	// Error is that of the worst token.
	Error     Measure `json:"error"`
	Tolerance float64 `json:"tolerance"`
	OK        bool    `json:"ok"`
	// Problem says why the tensors could not be run at all.
	Problem string `json:"problem,omitempty"`
}

func (r *run) checkModules(ctx context.Context) (err error) {
	subjects, o := r.subjects(), r.Options
	if !r.runs(checkModules) {
		subjects, o.Expect, o.Cast = nil, "", 0
		for _, s := range r.subjects() {
			if s.StateDict != nil && (r.asked(CheckMoE) || r.asked(CheckLogits)) {
				subjects = append(subjects, s.StateDict)
			}
		}
		if subjects == nil {
			return nil
		}
		r.report.Checks = append(r.report.Checks, CheckResult{Check: checkModules, Status: Passed})
	}
	if r.report.Modules, err = runModules(ctx, subjects[0], append(subjects, nil)[1], o); err != nil {
		return err
	}
	var worst Measure
	for _, m := range r.report.Modules {
		worst = max(worst, m.Error)
		if !m.OK {
			r.report.add(Finding{Check: checkModules, Block: m.Name, Message: cmp.Or(m.Problem, differsBy(m.Error, m.Tolerance))})
		}
	}
	r.report.result(checkModules).Summary = fmt.Sprintf("%s, worst error %v", count(len(r.report.Modules), "module"), worst)
	return nil
}

// runModules holds each subject's modules against the other's unsharded weights, or against its own
// if b is nil, and against the recording if there is one.
func runModules(ctx context.Context, a, b *Subject, o Options) ([]ModuleResult, error) {
	subjects, references := []*Subject{a}, []*model.Model{a.Model}
	if b != nil {
		subjects, references = []*Subject{a, b}, []*model.Model{b.Model, a.Model}
		if a.Edited != nil {
			references = []*model.Model{a.Model, a.Edited}
		}
	}
	var results []ModuleResult
	for i, s := range subjects {
		if len(s.Modules) == 0 {
			continue
		}
		found, err := againstUnsharded(ctx, s.Modules, references[i], o)
		if err == nil && o.Expect != "" {
			var recorded []ModuleResult
			recorded, err = againstRecording(s.Modules, o)
			found = append(found, recorded...)
		}
		if err != nil {
			return nil, err
		}
		for _, result := range found {
			result.Name = s.Name + ": " + result.Name
			results = append(results, result)
		}
	}
	return results, nil
}

func againstUnsharded(ctx context.Context, modules []Module, reference *model.Model, o Options) ([]ModuleResult, error) {
	results := make([]ModuleResult, len(modules))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(o.Jobs)
	for i, m := range modules {
		group.Go(func() error {
			defer crash.Catch()
			worst, err := moduleError(ctx, m, reference.Values, o)
			results[i], err = judgeModule(m.name(), worst, err, o)
			return err
		})
	}
	return results, group.Wait()
}

func moduleError(ctx context.Context, m Module, values shard.Values, o Options) (worst float64, err error) {
	whole, inputs, err := m.unsharded(values, cmp.Or(o.Tokens, moduleTokens), rand.New(rand.NewPCG(o.Seed, 0)))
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

// judgeModule turns a misfit into a failed result, and passes other errors on.
func judgeModule(name string, worst float64, err error, o Options) (ModuleResult, error) {
	result := ModuleResult{Name: name, Error: Measure(worst), Tolerance: limitsFor(o, nil).block}
	if misfit := (misfitError{}); errors.As(err, &misfit) {
		result.Error, result.Problem, err = Measure(math.NaN()), misfit.Error(), nil
	}
	result.OK = result.Error.within(result.Tolerance)
	return result, err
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
func againstRecording(modules []Module, o Options) ([]ModuleResult, error) {
	tables, in, err := readModuleRecording(o.Expect)
	if err != nil {
		return nil, err
	}
	var results []ModuleResult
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
				result, _ := judgeModule("recorded "+name, worst, err, o) // worstToken fails only with a misfit
				results = append(results, result)
			}
		}
		in = moduleInput{values: out.result}
	}
	return results, nil
}

// readModuleRecording returns a recording's activations by name, and its input.
func readModuleRecording(path string) (map[string]tokenRows, moduleInput, error) {
	var in moduleInput
	blocks, err := readTensors(path)
	if err != nil {
		return nil, in, err
	}
	tables := map[string]tokenRows{}
	for name, block := range blocks {
		t, err := tableOf(block)
		if err != nil {
			return nil, in, fmt.Errorf("%s: %s: %w", path, name, err)
		}
		tables[name] = newTokenRows(t.rows(), t.cols)
		for i, value := range t.values {
			tables[name][i/t.cols][i%t.cols] = float64(value)
			if name == "input_ids" {
				in.ids, in.positions = append(in.ids, int(value)), append(in.positions, i%t.cols)
			}
		}
	}
	if in.values = tables["input"]; in.values == nil && in.ids == nil || tables["output"] == nil {
		return nil, in, fmt.Errorf("%s: a rule file's modules need a recording of input or input_ids, and output", path)
	}
	return tables, in, nil
}
