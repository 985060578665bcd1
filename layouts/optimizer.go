package layouts

import (
	"context"

	"github.com/moeckpt/moeckpt/model"
)

// Optimizer is a checkpoint's offer of its training state.
type Optimizer struct {
	// Name is the algorithm, such as "adam". Form says how the state is stored, such as "buckets".
	Name string `json:"name"`
	Form string `json:"form"`
	// Covers lists the rules of the omissions that the state includes, besides those marked Optimizer.
	Covers []string `json:"-"`
	// Read parses the state's headers, while the checkpoint is open. Open leaves them alone, so that
	// the weights open as quickly with state as without. An error says why the state cannot be read;
	// the caller adds how to go on without it.
	Read func(context.Context) (*model.Training, error) `json:"-"`
}
