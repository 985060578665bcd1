package torchzip

import (
	"strings"

	"github.com/moeckpt/moeckpt/formats/internal/input"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/tensor"
)

// A DTensor is one rank's part of a distributed tensor. In the pickle it is the call
//
//	_rebuild_from_type_v2(_rebuild_wrapper_subclass, DTensor, (DTensor, dtype, shape, ...), (None, {_local_tensor, _spec}))
type DTensor struct {
	// Shape is that of the whole tensor.
	Shape tensor.Shape
	Local tensor.View
	// Spec is the DTensorSpec, with the mesh and the placements.
	Spec any
}

// ReadDistributed is Read for a file that may hold DTensors, which Read refuses. Each becomes a *DTensor.
func ReadDistributed(f tensor.File) (any, error) {
	root, err := read(f, 0, f.Size(), recogniseDistributed)
	if err != nil {
		return nil, input.Explain(f, input.TorchZip, err)
	}
	return root, nil
}

func recogniseDistributed(value any) (any, error) {
	call, ok := value.(*pickle.Object)
	if !ok || len(call.Args) != 4 {
		return recognise(value)
	}
	function, _ := call.Class.(pickle.Global)
	class, _ := call.Args[1].(pickle.Global)
	if function != rebuildFromType || class.Name != "DTensor" || !strings.HasPrefix(class.Module, "torch.distributed.") {
		return recognise(value)
	}
	args, _ := call.Args[2].(pickle.Tuple)
	state, _ := call.Args[3].(pickle.Tuple)
	if len(args) < 3 || len(state) != 2 {
		return nil, errTensorArgs
	}
	shape, okShape := pickle.AsInts(args[2])
	local, okLocal := pickle.Get[tensor.View](state[1], "_local_tensor")
	spec, okSpec := pickle.Get[any](state[1], "_spec")
	if !okShape || !okLocal || !okSpec {
		return nil, errTensorArgs
	}
	return &DTensor{shape, local, spec}, tensor.Shape(shape).Check()
}
