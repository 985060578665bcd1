package s3

// This file serves the files that are written at offsets, and not in parts.

// Create keeps the file in memory until Finish. A large one comes by Begin and PutPart instead.
func (s *sink) Create(name string, size int64) error {
	defer s.locked()()
	s.buffers[name] = make([]byte, size)
	return nil
}

func (s *sink) WriteAt(name string, data []byte, offset int64) error {
	defer s.locked()()
	copy(s.buffers[name][offset:], data)
	return nil
}

func (*sink) WriteBack(string, int64, int64, bool) error { return nil }

func (*sink) Sync(string) error { return nil }

func (s *sink) Finish(name string) error {
	s.mu.Lock()
	data, buffered := s.buffers[name]
	delete(s.buffers, name)
	s.mu.Unlock()
	if !buffered {
		return nil
	}
	size := int64(len(data))
	step, err := s.PartSize(size), s.Begin(name, size, true)
	for at := int64(0); err == nil && at < max(size, 1); at += step {
		err = s.PutPart(name, int(at/step), data[at:min(at+step, size)])
	}
	return err
}
