"""What does a server's log show?"""
