package moeckpt

import (
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

// Optimizer says what training state a checkpoint holds.
type Optimizer struct {
	// Name is the algorithm, such as "adam". Form says how the state is stored, such as "buckets".
	Name string `json:"name"`
	Form string `json:"form"`
}

// TrainingState is the account of the state that an output holds.
type TrainingState struct {
	// Parameters counts the tensors that have moments, and Masters those that have a float32 copy too.
	// A run that is published has shown that each copy rounds to its weight.
	Parameters int `json:"parameters"`
	Masters    int `json:"masters"`
	// Bytes counts the state once, without replicas or padding.
	Bytes int64 `json:"bytes"`
	// Counters holds the step, the iteration, the samples and the schedule, as text.
	Counters map[string]string `json:"counters"`
}

func optimizerOf(offer *layouts.Optimizer) *Optimizer {
	if offer == nil {
		return nil
	}
	return &Optimizer{offer.Name, offer.Form}
}

func accountOf(t *model.Training) *TrainingState {
	if t == nil {
		return nil
	}
	account := &TrainingState{Counters: t.Counters}
	for name, value := range t.Values {
		account.Bytes += tensor.Info{DType: value.DType(), Shape: value.Shape()}.Size()
		if strings.HasSuffix(name, model.ExpAvg.Of("")) {
			account.Parameters++
		} else if strings.HasSuffix(name, model.Master.Of("")) {
			account.Masters++
		}
	}
	return account
}
