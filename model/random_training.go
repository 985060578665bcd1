package model

import (
	"fmt"
	"strconv"

	"github.com/moeckpt/moeckpt/model/internal/noise"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// RandomTraining returns Adam's state for a model that Random made, as if after some steps of 1,024
// samples. Like the weights, it is computed as it is read.
func RandomTraining(m *Model, steps int, seed uint64) *Training {
	const gradient, batch = 1e-4, 1024
	t := &Training{Values: shard.Values{}, Counters: map[string]string{
		"step": strconv.Itoa(steps), "iteration": strconv.Itoa(steps), "consumed_train_samples": strconv.Itoa(steps * batch),
	}}
	for p := range m.Spec.Params() {
		if !p.Role.Trained() {
			continue
		}
		name := p.String()
		weight, key := m.Values[name], func(s State) string { return fmt.Sprint(seed, " ", s.Of(name)) }
		t.Values[Master.Of(name)] = noise.Finer(key(Master), weight)
		t.Values[ExpAvg.Of(name)] = noise.Signed(key(ExpAvg), tensor.F32, weight.Shape(), gradient)
		t.Values[ExpAvgSq.Of(name)] = noise.Positive(key(ExpAvgSq), weight.Shape(), gradient*gradient)
	}
	return t
}
