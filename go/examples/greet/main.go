// `greet listen NAME [PEER...]` answers each caller. `greet dial NAME TEXT` calls, and prints the answer.
package main

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"tcx/channel"
)

func main() {
	log.SetFlags(0)
	err := errors.New("usage: greet listen NAME [PEER...] | greet dial NAME TEXT")
	switch args := os.Args[1:]; {
	case len(args) >= 2 && args[0] == "listen":
		err = listen(args[1], args[2:])
	case len(args) == 3 && args[0] == "dial":
		err = dial(args[1], args[2])
	}
	if err != nil {
		log.Fatal("greet: ", err)
	}
}

func listen(name string, allow []string) error {
	listener, err := channel.Listen(name, allow...)
	if err != nil {
		return err
	}
	defer listener.Close()
	fmt.Println("listening as", name)
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			if text, err := io.ReadAll(conn); err != nil {
				log.Print("greet: ", conn.RemoteAddr(), ": ", err)
			} else {
				fmt.Fprintf(conn, "Go heard %s from %s", text, conn.(*channel.Conn).Peer.Owner)
			}
		}()
	}
}

func dial(name, text string) error {
	conn, err := channel.Dial(name)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = io.WriteString(conn, text)
	if err := errors.Join(err, conn.(*channel.Conn).CloseWrite()); err != nil {
		return err
	}
	answer, err := io.ReadAll(conn)
	if err == nil {
		fmt.Printf("%s, says %s\n", answer, conn.RemoteAddr())
	}
	return err
}
