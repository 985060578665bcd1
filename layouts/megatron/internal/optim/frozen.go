package optim

import (
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// frozenNote ends the error for state that does not fit the parameters. A frozen parameter has no state,
// and no checkpoint lists which are frozen, so only the forms that keep the weights' keys can show them.
const frozenNote = "moeckpt cannot place frozen parameters in state that has no names, nor trained ones that are not the model's"

func isPadding(name string) bool {
	return name == model.PaddingName(model.Embedding) || name == model.PaddingName(model.Head)
}

// noteFrozen reports whether a parameter is frozen, and records it if so.
func (r *reader) noteFrozen(name string, values shard.Values) bool {
	hasKeys := r.Dist && r.run.form != Buckets && r.run.form != gathered
	if !hasKeys || slices.ContainsFunc(model.OptimizerStates(), func(s model.State) bool { return values[s.Of(name)] != nil }) {
		return false
	}
	if r.run.frozen == nil {
		r.run.frozen = map[string]bool{}
	}
	if !isPadding(name) { // Those rows go with their tensor.
		r.run.frozen[name] = true
	}
	return true
}

func (r *Run) describeFrozen() string {
	if len(r.frozen) == 0 {
		return ""
	}
	return fmt.Sprintf("the run has frozen parameters (%d, such as %s)", len(r.frozen), slices.Min(slices.Collect(maps.Keys(r.frozen))))
}

// withoutFrozen returns the tensors that have state. Each must be frozen whole or not at all.
func (w *Writer) withoutFrozen(all []parameter) (trained []parameter, err error) {
	if len(w.frozen) == 0 {
		return all, nil
	}
	routed := 0
	for _, p := range all {
		names := slices.DeleteFunc(p.Expr.Names(), isPadding)
		switch live := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return w.frozen[name] }); {
		case len(live) == 0:
			continue
		case len(live) < len(names):
			return nil, fmt.Errorf("%s, and %s would join some of them with %s, which is trained; try --layer-keys numbered", w.describeFrozen(), p.Name, live[0])
		case p.routed:
			routed++
		}
		trained = append(trained, p)
	}
	if w.links > 1 && (routed == 0 || routed == len(trained)) {
		return nil, fmt.Errorf("%s, which leave one of this grid's two optimizers empty; use --ep 1 with --etp equal to --tp", w.describeFrozen())
	}
	return trained, nil
}
